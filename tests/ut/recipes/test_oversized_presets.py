import pytest

from vllm_ascend_k3.recipes import yaml_text
from vllm_ascend_k3.recipes.schema import RecipeError

LONG = "a: &long " + "x" * 50_000 + "\n"


@pytest.mark.parametrize("aliases", ["*long", "{*long : 1}"])
def test_one_long_string_aliased_many_times(aliases):
    with pytest.raises(RecipeError, match="1,048,576 characters, with aliases written out"):
        yaml_text.parse(LONG + f"b: [{', '.join([aliases] * 5000)}]", "preset.yaml")


def test_a_long_list_is_refused_before_its_end_is_read():
    with pytest.raises(RecipeError, match="the limit is 20,000 values"):
        yaml_text.parse("a:\n" + "- 1\n" * 250_000 + "\t]", "preset.yaml")
