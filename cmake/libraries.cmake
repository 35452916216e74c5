# The shared and static libraries, and what `cmake --install` or a wheel holds.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Plain linker flags, so that a user of the installed static library needs no find_package for our dependencies.
get_target_property(requires cinfer_objects CINFER_REQUIRES)
pkg_check_modules(CINFER_DEPENDENCIES REQUIRED QUIET ${requires})
set(private_libraries ${CINFER_DEPENDENCIES_LDFLAGS})
if(CINFER_WITH_CUDA)
  list(APPEND private_libraries -L${CUDAToolkit_LIBRARY_DIR} -lcudart_static -lrt)
endif()
list(APPEND private_libraries -lpthread -ldl -lm)

add_library(cinfer SHARED $<TARGET_OBJECTS:cinfer_objects>)
add_library(cinfer_static STATIC $<TARGET_OBJECTS:cinfer_objects>)
foreach(library cinfer cinfer_static)
  add_library(cinfer::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME cinfer LINKER_LANGUAGE C)
  target_link_libraries(${library} PRIVATE ${private_libraries})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/framework/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
target_link_options(cinfer PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map,--as-needed)
if(NOT CINFER_SANITIZE)
  target_link_options(cinfer PRIVATE LINKER:--no-undefined)
endif()

if(SKBUILD)
  set_target_properties(cinfer_static PROPERTIES EXCLUDE_FROM_ALL ON)
  install(TARGETS cinfer DESTINATION cinfer)
  if(CINFER_SELF_CONTAINED)
    # Only from inside the package can the command find the libraries that auditwheel adds.
    set_target_properties(infer PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS infer DESTINATION cinfer)
    install(PROGRAMS tools/python/launch_infer.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME infer)
  else()
    install(TARGETS infer DESTINATION ${SKBUILD_SCRIPTS_DIR})
  endif()
  return()
endif()

# The interface only grows, so every release keeps this soname.
set_target_properties(cinfer PROPERTIES VERSION 1.${PROJECT_VERSION} SOVERSION 1)
install(TARGETS cinfer cinfer_static EXPORT cinfer)
install(TARGETS infer)
install(FILES framework/include/cinfer.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT cinfer NAMESPACE cinfer:: FILE cinferConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/cinfer)
write_basic_package_version_file(cinferConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/cinferConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/cinfer)

# Paths are relative to the .pc file, so `--install --prefix` and moving the tree both work.
file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH prefix_to_lib ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN private_libraries " " private_flags)
configure_file(${CMAKE_CURRENT_LIST_DIR}/cinfer.pc.in cinfer.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cinfer.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
