cmake_minimum_required(VERSION 3.18)
project(kvxfer LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

function(add_extension folder name)
  nanobind_add_module(${name} NOMINSIZE ${ARGN})
  target_include_directories(${name} PRIVATE kvxfer/native)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION kvxfer/${folder})
  nanobind_add_stub(${name}_stub MODULE ${name} OUTPUT ${name}.pyi DEPENDS ${name}
                    PYTHON_PATH $<TARGET_FILE_DIR:${name}>)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pyi DESTINATION kvxfer/${folder})
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS kvxfer/native/*.cc)
list(FILTER sources EXCLUDE REGEX "fake_verbs.cc$")
add_extension(native _core ${sources})
add_extension(native _fake_verbs kvxfer/native/rdma/fake_verbs.cc)
add_extension(kernels _launcher kvxfer/kernels/launcher.cc)
