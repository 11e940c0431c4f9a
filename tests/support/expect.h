#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <vector>

namespace afdlink::test {

// Passes if `action` throws an `Error` whose message has every one of `parts`.
template <typename Error>
::testing::AssertionResult throws(const auto& action, std::initializer_list<const char*> parts = {}) {
  try {
    action();
  } catch (const Error& error) {
    for (const char* part : parts) {
      if (std::string(error.what()).find(part) != std::string::npos) continue;
      return ::testing::AssertionFailure() << "'" << part << "' is not in: " << error.what();
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace afdlink::test

// EXPECT_ERROR(Timeout, attention.wait(handle), "ffn 1")
#define EXPECT_ERROR(Error, statement, ...) \
  EXPECT_TRUE(::afdlink::test::throws<Error>([&] { statement; }, {__VA_ARGS__}))
