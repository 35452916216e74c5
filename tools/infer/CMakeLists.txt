# The command sees only cinfer.h, and holds the library itself, so that it runs from anywhere.
# In the self-contained wheel it shares the Python package's copy.
find_package(ZLIB REQUIRED)
file(GLOB command_sources CONFIGURE_DEPENDS *.c)
add_executable(infer ${command_sources})
set_target_properties(infer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(infer PRIVATE _GNU_SOURCE)
target_link_libraries(infer PRIVATE $<IF:$<BOOL:${CINFER_SELF_CONTAINED}>,cinfer,cinfer_static>
                                    PkgConfig::CJSON ZLIB::ZLIB Threads::Threads m)
