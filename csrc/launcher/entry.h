// What lets one launcher call any operator. The build puts K3_ENTRY(Type) into the operator library, after
// the generated aclnn header, so the compiler reads the parameters' types from that header. This is C++17,
// and no C++ library type crosses it, since CANN and torch have different ABIs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>

#include "aclnn/acl_meta.h"

namespace k3 {

enum Kind : char { kTensor = 't', kIntArray = 'a', kInt = 'i', kFloat = 'f', kBool = 'b' };

union Argument {
  aclTensor* tensor;
  const aclIntArray* array;
  int64_t integer;
  double real;
  bool flag;
};

struct Entry {
  // A Kind for each parameter of aclnn<Type>GetWorkspaceSize but the last two, and then a zero.
  const char* kinds;
  aclnnStatus (*getWorkspaceSize)(const Argument* arguments, uint64_t* bytes, aclOpExecutor** executor);
};

// Defined for the types that the launcher can pass.
template <typename T>
struct Parameter;
template <Kind K, auto Member>
struct ParameterOf {
  static constexpr char kKind = K;
  static constexpr auto kMember = Member;
};
template <>
struct Parameter<aclTensor*> : ParameterOf<kTensor, &Argument::tensor> {};
template <>
struct Parameter<const aclTensor*> : ParameterOf<kTensor, &Argument::tensor> {};
template <>
struct Parameter<const aclIntArray*> : ParameterOf<kIntArray, &Argument::array> {};
template <>
struct Parameter<int64_t> : ParameterOf<kInt, &Argument::integer> {};
template <>
struct Parameter<double> : ParameterOf<kFloat, &Argument::real> {};
template <>
struct Parameter<bool> : ParameterOf<kBool, &Argument::flag> {};

template <auto Function, typename... Types>
struct Unpacking {
  static constexpr char kKinds[] = {Parameter<Types>::kKind..., 0};

  template <size_t... I>
  static aclnnStatus Call(const Argument* arguments, uint64_t* bytes, aclOpExecutor** executor) {
    return Function(arguments[I].*Parameter<Types>::kMember..., bytes, executor);
  }
};

template <auto Function, typename Parameters, size_t... I>
constexpr Entry EntryFor(std::index_sequence<I...>) {
  using Unpack = Unpacking<Function, std::tuple_element_t<I, Parameters>...>;
  return {Unpack::kKinds, Unpack::template Call<I...>};
}

template <auto Function, typename... Types>
constexpr Entry MakeEntry(aclnnStatus (*)(Types...)) {
  return EntryFor<Function, std::tuple<Types...>>(std::make_index_sequence<sizeof...(Types) - 2>());
}

}  // namespace k3

#define K3_EXPORT extern "C" __attribute__((visibility("default")))
#define K3_ENTRY(Type)                        \
  K3_EXPORT const k3::Entry k3EntryOf##Type = \
      k3::MakeEntry<aclnn##Type##GetWorkspaceSize>(aclnn##Type##GetWorkspaceSize)
