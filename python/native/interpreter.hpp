#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <spillway/task.hpp>
#include <string>
#include <string_view>

// How the runtime's threads and forks call into Python.
namespace spillway::python {

namespace py = pybind11;

/// A reference that any thread may copy and drop, without the interpreter's lock.
using held_object = std::shared_ptr<const py::object>;
held_object hold(py::object object);

/// The interpreter's lock. A thread keeps its `threading.local` values from one time to the next.
class interpreter_lock {
 public:
  interpreter_lock();
  interpreter_lock(const interpreter_lock&) = delete;
  interpreter_lock& operator=(const interpreter_lock&) = delete;
  ~interpreter_lock() { PyGILState_Release(former_); }

 private:
  PyGILState_STATE former_;
};

/// As the nearest of the runtime's exceptions, with the traceback in its text.
[[noreturn]] void throw_as_runtimes(const py::error_already_set& raised);

/// Makes a call that uses Python objects, from any thread. Its result must hold none but by `hold`.
template <class Call>
auto in_python(Call call) {
  const interpreter_lock lock;
  try {
    return call();
  } catch (const py::error_already_set& raised) {
    throw_as_runtimes(raised);
  }
}

/// Of one of the package's modules.
py::object package_member(const char* module, const char* name);

/// Bytes that are not UTF-8 pass both ways, as they do in Python's file names.
py::str to_python(std::string_view text);
std::string text_of(py::handle text);

py::object to_python(const json& value);
/// Raises TypeError for what JSON and bytes cannot hold.
json json_from(py::handle value, int depth = 0);

// Each adds a part of the extension module.
void bind_interpreter(py::module_& module);
void bind_tasks(py::module_& module);
void bind_stages(py::module_& module);
void bind_policies(py::module_& module);

}  // namespace spillway::python
