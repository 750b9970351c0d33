// The one way into AscendC: a Python module that makes the two-phase aclnn call. It uses only Python's stable
// ABI, and only submit_npu.cpp uses torch's, so one build for the twin serves any of their versions. It knows
// no operator: entry.h says how a library describes its own.
//
//   launch = bind(library_path, "RecurrentKdaK3")
//   launch(device_index, allocate, *arguments)   # allocate(bytes) returns a tensor for the workspace
#include <cstring>
#include <memory>

#include "arguments.h"
#include "submit.h"

namespace k3 {
namespace {

using Reference = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

Reference Own(PyObject* object) { return {Checked(object), Py_DecRef}; }

struct Operator {
  Library library;
  std::string name;
  const Entry* entry;
  aclnnStatus (*run)(void*, uint64_t, aclOpExecutor*, aclrtStream);
};

template <typename Body>
PyObject* RaisingInPython(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

void Run(const Operator& op, PyObject* allocate, PyObject* const* values) {
  const auto arguments = std::make_shared<Arguments>(op.library);
  for (const char* kind = op.entry->kinds; *kind; ++kind) arguments->Add(static_cast<Kind>(*kind), *values++);
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
  op.library.Check(op.entry->getWorkspaceSize(arguments->Data(), &bytes, &executor) == 0, op.name);
  std::unique_ptr<aclOpExecutor, decltype(op.library.destroyExecutor)> unused(executor,
                                                                              op.library.destroyExecutor);

  // Torch's allocator gives this memory only to later work on the same stream, so it is let go at once.
  Reference workspace(nullptr, Py_DecRef);
  void* address = nullptr;
  if (bytes > 0) {
    workspace = Own(PyObject_CallFunction(allocate, "K", static_cast<unsigned long long>(bytes)));
    address = Checked(PyLong_AsVoidPtr(Own(PyObject_CallMethod(workspace.get(), "data_ptr", nullptr)).get()));
  }
  unused.release();
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> unlocked(PyEval_SaveThread(),
                                                                                 PyEval_RestoreThread);
  Submit(op.name.c_str(), [&op, arguments, address, bytes, executor](aclrtStream stream) {
    op.library.Check(op.run(address, bytes, executor, stream) == 0, op.name);
  });
}

PyObject* Launch(PyObject* self, PyObject* const* values, Py_ssize_t count) {
  return RaisingInPython([&] {
    const Operator& op = *static_cast<Operator*>(PyCapsule_GetPointer(self, nullptr));
    const Py_ssize_t arity = std::strlen(op.entry->kinds);
    if (count != arity + 2)
      throw std::runtime_error(op.name + " takes " + std::to_string(arity) + " arguments");
    OnDevice(Checked(PyLong_AsLong(values[0])), [&] { Run(op, values[1], values + 2); });
    return Py_NewRef(Py_None);
  });
}

PyObject* Bind(PyObject*, PyObject* values) {
  static PyMethodDef launch = {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Launch)),
                               METH_FASTCALL, nullptr};
  return RaisingInPython([&] {
    const char *path, *type;
    Checked(PyArg_ParseTuple(values, "ss", &path, &type));
    auto op =
        std::make_unique<Operator>(Operator{Library(path), std::string("aclnn") + type, nullptr, nullptr});
    op->library.Find(op->run, op->name);
    op->library.Find(op->entry, std::string("k3EntryOf") + type);
    // Never freed, like its library.
    return PyCFunction_New(&launch, Own(PyCapsule_New(op.release(), nullptr, nullptr)).get());
  });
}

PyMethodDef methods[] = {{"bind", Bind, METH_VARARGS, nullptr}, {}};
PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_launcher", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace k3

PyMODINIT_FUNC PyInit__launcher() { return PyModule_Create(&k3::module); }
