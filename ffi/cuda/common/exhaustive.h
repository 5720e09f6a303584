// In a kernel, the last case of a choice is an `else`, which saves a comparison. So each choice on
// a run-time Dtype or Activation asserts the list that it was written for, and a new row in
// core/types.h fails to compile there.
#pragma once

#include "core/types.h"

namespace jaxconv::cuda {

template <auto kValue, auto... kListed>
inline constexpr bool kOneOf = ((kValue == kListed) || ...);

#define JAXCONV_ROW(enumerator, ...) &&kOneOf<Dtype::enumerator, kListed...>
template <Dtype... kListed>
inline constexpr bool kEveryFloat = true JAXCONV_FLOATS(JAXCONV_ROW);
#undef JAXCONV_ROW

#define JAXCONV_ROW(enumerator, ...) &&kOneOf<Activation::enumerator, kListed...>
template <Activation... kListed>
inline constexpr bool kEveryActivation = true JAXCONV_ACTIVATIONS(JAXCONV_ROW);
#undef JAXCONV_ROW

}  // namespace jaxconv::cuda
