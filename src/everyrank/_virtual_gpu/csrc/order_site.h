// The line of Python behind a kernel. It is taken for every kernel, so it is only two pairs of numbers.
#pragma once

#include <tuple>

namespace everyrank::order {

struct Place {
  void* code = nullptr;  // A code object, which is kept for ever.
  int instruction = 0;

  bool operator<(const Place& other) const {
    return std::tie(code, instruction) < std::tie(other.code, other.instruction);
  }
};

struct Site {
  Place user;
  Place library;          // The innermost frame of a library that the user's line called.
  bool backward = false;  // It ran on a thread of autograd's, and `user` is the line that waits for that.

  bool operator<(const Site& other) const { return std::tie(user, library) < std::tie(other.user, other.library); }
};

enum class FileKind { plumbing, library, user };

// `classify` is a Python function from a file's name to its kind. It is kept for ever.
void classify_files(void* classify);
// Takes the GIL.
Site current_site() noexcept;
bool is_python_thread() noexcept;
// Has the main thread call `function` soon. It may be called without the GIL.
void call_on_main_thread(int (*function)(void*), void* argument) noexcept;
// Has the interpreter raise the current Python error at its next step. It needs the GIL.
void raise_soon() noexcept;

}  // namespace everyrank::order
