cmake_minimum_required(VERSION 3.18)
project(cotenant LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE module.cpp slot_loop.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION cotenant)
