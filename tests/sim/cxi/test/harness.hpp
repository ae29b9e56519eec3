// Tests that each run in a process of their own, since a broken rule aborts.
#pragma once

#include <cstdint>
#include <functional>
#include <sys/types.h>

// `rule` is the one that the body must be caught breaking, or 0 for a body that must return.
bool add_test(const char *name, int rule, void (*body)());

#define CAUGHT(rule, name)                                                  \
  void name();                                                              \
  [[maybe_unused]] const bool name##_added = add_test(#name, rule, name); \
  void name()
#define TEST(name) CAUGHT(0, name)

void expect_equal(int64_t got, int64_t wanted, const char *text, const char *file, int line);
#define EQUAL(got, wanted) expect_equal(int64_t(got), int64_t(wanted), #got, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(bool(condition), true)
#define OK(call) EQUAL(call, 0)

[[noreturn]] void skip(const char *reason);
double seconds();
void sleep_ms(unsigned milliseconds);
bool eventually(const std::function<bool()> &condition);

// Runs `body` in a child, which then idles until it is killed or its parent ends.
pid_t spawn(const std::function<void()> &body);
// The same, without waiting for `body` to return.
pid_t start(const std::function<void()> &body);
void kill_child(pid_t child);

// Zeroed pages that children share.
char *pages(size_t length);
template <class Value> Value &shared() { return *reinterpret_cast<Value *>(pages(sizeof(Value))); }
