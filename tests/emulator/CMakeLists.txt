# Runs the CUDA kernels on an x86-64 CPU, as a check while developing: see docs/emulator.md.
option(CINFER_EMULATOR "Run the GPU kernels on an emulated GPU" OFF)
if(NOT CINFER_EMULATOR)
  return()
endif()
if(CINFER_CUDA)
  message(FATAL_ERROR "CINFER_EMULATOR needs -DCINFER_CUDA=OFF")
endif()
set_property(DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTY LABELS emulated)

set(kernels ${gpu_sources})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
set(machine copies.cpp device.cpp scheduler.cpp warps.cpp)

# The C compiler's driver compiles these as C++, so that the rest of the project needs no C++ toolchain.
unset(CMAKE_C_STANDARD)
set_source_files_properties(${kernels} ${machine} faults.cpp PROPERTIES LANGUAGE C)
add_compile_options("SHELL:-x c++" -std=c++20 -mavx2 -mfma -mf16c -fno-exceptions -fno-strict-aliasing -Wno-shadow
                    -Wno-unknown-pragmas)
set_source_files_properties(${machine} PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "-O1;-g1;-w;-Wno-psabi;-include;intrinsics.h;-fsanitize=alignment,bounds;-fno-sanitize-recover=all")

add_library(cinfer_emulator STATIC ${machine} ${kernels})
set_target_properties(cinfer_emulator PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(cinfer_emulator PRIVATE $<TARGET_PROPERTY:cinfer_objects,INCLUDE_DIRECTORIES>)
target_compile_definitions(cinfer_emulator PRIVATE $<TARGET_PROPERTY:cinfer_objects,COMPILE_DEFINITIONS>)

# The vendor libraries' implementations decline every layer.
set(declining "#include \"core/step.h\"\n")
string(APPEND declining "static void propose(ci_step *step) { ci_decline(step, \"the GPU is emulated\"); }\n")
foreach(source IN LISTS gpu_sources)
  if(source MATCHES "/layers/.*/([a-z0-9_]+_(cudnn|cublas))\\.c$")
    string(TOUPPER "CI_${CMAKE_MATCH_2}" backend)
    string(APPEND declining
           "const ci_impl ci_${CMAKE_MATCH_1} = {\"${CMAKE_MATCH_1}\", ${backend}, .propose = propose};\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT declining.c CONTENT "${declining}")

get_target_property(host_sources cinfer_objects SOURCES)
list(FILTER host_sources EXCLUDE REGEX "/absent\\.c$")
list(APPEND host_sources ${PROJECT_SOURCE_DIR}/framework/vendor/loading.c ${PROJECT_SOURCE_DIR}/framework/vendor/nvjpeg.c)
set_property(TARGET cinfer_objects PROPERTY SOURCES ${host_sources} ${CMAKE_CURRENT_BINARY_DIR}/declining.c)
target_include_directories(cinfer_objects BEFORE PUBLIC include)
target_compile_definitions(cinfer_objects PUBLIC CI_WITH_CUDA CI_WITH_HOPPER)
target_link_libraries(cinfer_emulator PUBLIC stdc++ ubsan)
target_link_libraries(cinfer_objects PUBLIC cinfer_emulator)
target_link_libraries(cinfer PRIVATE cinfer_emulator)
# The static library holds the emulator's objects itself, since they and the library's refer to each other.
target_sources(cinfer_static PRIVATE $<TARGET_OBJECTS:cinfer_emulator>)
target_link_libraries(cinfer_static PRIVATE stdc++ ubsan)

add_executable(emulator_faults faults.cpp)
target_link_libraries(emulator_faults PRIVATE cinfer_objects)
function(expect fault report)
  add_test(NAME emulator_${fault} COMMAND emulator_faults ${fault})
  set_tests_properties(emulator_${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${report}")
endfunction()
expect(none "result 7")
expect(unwaited_copy "result -?nan")
expect(unsynchronised_read "result -?nan")
set_tests_properties(emulator_unsynchronised_read PROPERTIES ENVIRONMENT CINFER_EMULATOR_REVERSE=1)
expect(lost_arrival "threads 0 to 63: waiting at .*faults.cpp.*deadlock")
expect(lost_update "result 1[0-9][0-9]")
set_tests_properties(emulator_lost_update PROPERTIES ENVIRONMENT CINFER_EMULATOR_SEED=1)
expect(misaligned_copy "is not a multiple of 16")
expect(shared_overrun "wrote past its 1024 bytes|heap-buffer-overflow")
expect(global_overrun "bad access|SEGV")
