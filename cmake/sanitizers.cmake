set(SPILLWAY_SANITIZERS "" CACHE STRING "What to give clang's -fsanitize, such as address,undefined")

if(SPILLWAY_SANITIZERS)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SPILLWAY_SANITIZERS};-fno-sanitize-recover=all>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  if(SPILLWAY_SANITIZERS MATCHES address)
    add_compile_definitions(SPILLWAY_CHECKS_ADDRESSES)
  endif()
  # Modules are linked with no symbol left undefined, so they need the runtime as a library.
  add_link_options("$<$<LINK_LANGUAGE:CXX>:-fsanitize=${SPILLWAY_SANITIZERS};-shared-libsan>")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib/linux
    OUTPUT_VARIABLE sanitizer_runtimes OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND CMAKE_BUILD_RPATH ${sanitizer_runtimes})
endif()
