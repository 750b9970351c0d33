// An operator library, opened by its full path, with the aclnn runtime that it was linked against.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"

namespace k3 {

class Library {
 public:
  // Never closed: launches may still be queued when Python lets go of it.
  explicit Library(const char* path) : handle_(dlopen(path, RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw std::runtime_error(dlerror());
    Find(createTensor, "aclCreateTensor");
    Find(destroyTensor, "aclDestroyTensor");
    Find(createIntArray, "aclCreateIntArray");
    Find(destroyIntArray, "aclDestroyIntArray");
    Find(destroyExecutor, "aclDestroyAclOpExecutor");
    Find(recentError_, "aclGetRecentErrMsg");
  }

  template <typename Symbol>
  void Find(Symbol*& symbol, const std::string& name) const {
    symbol = reinterpret_cast<Symbol*>(dlsym(handle_, name.c_str()));
    if (!symbol) throw std::runtime_error("the operator library has no symbol " + name);
  }

  void Check(bool ok, const std::string& what) const {
    if (ok) return;
    const char* reason = recentError_();
    throw std::runtime_error(what + " failed:\n" + (reason ? reason : "see CANN's log"));
  }

  decltype(aclCreateTensor)* createTensor;
  decltype(aclDestroyTensor)* destroyTensor;
  decltype(aclCreateIntArray)* createIntArray;
  decltype(aclDestroyIntArray)* destroyIntArray;
  decltype(aclDestroyAclOpExecutor)* destroyExecutor;

 private:
  void* handle_;
  decltype(aclGetRecentErrMsg)* recentError_;
};

}  // namespace k3
