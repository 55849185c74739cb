#include "order_site.h"

#include <Python.h>
#include <frameobject.h>

#include <signal.h>

#include <array>
#include <atomic>
#include <memory>
#include <unordered_map>
#include <utility>

// Its header would bring in most of torch.
namespace torch::autograd {
int get_current_graph_task_id();
}

namespace everyrank::order {
namespace {

// The GIL guards these.
PyObject* kind_of_file = nullptr;
auto& code_kinds = *new std::unordered_map<PyCodeObject*, FileKind>;
PyThreadState* last_caller = nullptr;

FileKind kind_of(PyCodeObject* code) {
  if (auto known = code_kinds.find(code); known != code_kinds.end()) return known->second;
  PyObject* answer = kind_of_file ? PyObject_CallOneArg(kind_of_file, code->co_filename) : nullptr;
  if (!answer) {
    // A signal's handler may have raised in there.
    if (PyErr_Occurred()) raise_soon();
    return FileKind::plumbing;
  }
  Py_INCREF(code);
  FileKind kind = code_kinds[code] = static_cast<FileKind>(PyLong_AsLong(answer));
  Py_DECREF(answer);
  return kind;
}

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti * 2;
#endif
}

void look_through(PyThreadState* thread, Site& site) {
  PyFrameObject* frame = PyThreadState_GetFrame(thread);
  while (frame) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    FileKind kind = kind_of(code);
    Py_DECREF(code);
    if (kind == FileKind::user) site.user = {code, instruction_of(frame)};
    if (kind == FileKind::library && !site.library.code) site.library = {code, instruction_of(frame)};
    PyFrameObject* caller = site.user.code ? nullptr : PyFrame_GetBack(frame);
    Py_DECREF(frame);
    frame = caller;
  }
}

bool is_alive(PyThreadState* thread) {
  PyThreadState* each = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (each && each != thread) each = PyThreadState_Next(each);
  return each != nullptr;
}

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing();
#else
  return _Py_IsFinalizing();
#endif
}

}  // namespace

void classify_files(void* classify) { kind_of_file = static_cast<PyObject*>(classify); }

Site current_site() noexcept {
  Site site;
  if (!is_python_thread()) return site;
  PyGILState_STATE gil = PyGILState_Ensure();
  // A tensor may be freed while an exception is on its way, and a collection could run any code.
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  int collects = PyGC_Disable();
  PyThreadState* thread = PyThreadState_Get();
  look_through(thread, site);
  if (torch::autograd::get_current_graph_task_id() < 0) {
    if (site.user.code) last_caller = thread;
  } else if (!site.user.code && is_alive(last_caller)) {
    site.backward = true;
    look_through(last_caller, site);
  }
  if (collects) PyGC_Enable();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return site;
}

bool is_python_thread() noexcept { return Py_IsInitialized() && !is_finalizing() && PyGILState_GetThisThreadState(); }

void call_on_main_thread(int (*function)(void*), void* argument) noexcept { Py_AddPendingCall(function, argument); }

void raise_soon() noexcept {
  auto* error = new std::array<PyObject*, 3>;
  PyErr_Fetch(&(*error)[0], &(*error)[1], &(*error)[2]);
  call_on_main_thread(
      [](void* held) {
        auto [type, value, traceback] = *std::unique_ptr<std::array<PyObject*, 3>>(static_cast<decltype(error)>(held));
        PyErr_Restore(type, value, traceback);
        return -1;
      },
      error);
}

// How often the signal has come since the first call. Its handler, if it has one, still runs.
extern "C" __attribute__((visibility("default"))) int everyrank_count_signals(int number) {
  static std::atomic<int> count;
  static void (*handler)(int);
  void (*counting)(int) = [](int number) {
    count++;
    handler(number);
  };
  struct sigaction action;
  sigaction(number, nullptr, &action);
  if (action.sa_handler != counting && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
    handler = std::exchange(action.sa_handler, counting);
    sigaction(number, &action, nullptr);
  }
  return count;
}

}  // namespace everyrank::order
