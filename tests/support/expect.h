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

// Two RDMA ports that reach each other, from AFDLINK_TEST_VERBS=rxe0,rxe1. Without it, the suites have no verbs
// instance.
inline std::vector<std::string> verbs_interfaces() {
  const char* value = ::secure_getenv("AFDLINK_TEST_VERBS");
  if (value == nullptr) return {};
  const std::string pair = value;
  return {pair.substr(0, pair.find(',')), pair.substr(pair.find(',') + 1)};
}

}  // namespace afdlink::test

// EXPECT_ERROR(Timeout, attention.wait(handle), "ffn 1")
#define EXPECT_ERROR(Error, statement, ...) \
  EXPECT_TRUE(::afdlink::test::throws<Error>([&] { statement; }, {__VA_ARGS__}))
