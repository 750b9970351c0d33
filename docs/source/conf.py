project = "vllm-ascend-k3"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

# Docstrings put names between single backticks, as Markdown does.
default_role = "literal"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "sphinx_book_theme"
html_title = project
html_show_copyright = False
html_theme_options = {"show_toc_level": 2, "footer_content_items": []}
