cmake_minimum_required(VERSION 3.18)
project(kvxfer LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS kvxfer/native/*.cc)
nanobind_add_module(_core NOMINSIZE ${sources})
target_compile_features(_core PRIVATE cxx_std_17)
target_include_directories(_core PRIVATE kvxfer/native)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _core LIBRARY DESTINATION kvxfer/native)

nanobind_add_module(_launcher NOMINSIZE kvxfer/kernels/launcher.cc)
target_compile_features(_launcher PRIVATE cxx_std_17)
target_compile_options(_launcher PRIVATE -Wall -Wextra)
install(TARGETS _launcher LIBRARY DESTINATION kvxfer/kernels)
