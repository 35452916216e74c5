# stb is compiled in from its headers. libjpeg-turbo, libwebp and libtiff are used where they are found.
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb REQUIRED)
target_include_directories(cinfer_objects SYSTEM PUBLIC ${STB_INCLUDE_DIR})
pkg_check_modules(INFLATE REQUIRED IMPORTED_TARGET GLOBAL zlib)
target_link_libraries(cinfer_objects PUBLIC PkgConfig::INFLATE)
set_property(TARGET cinfer_objects APPEND PROPERTY CINFER_REQUIRES zlib)

set(names JPEG WEBP TIFF)
set(modules libjpeg libwebp libtiff-4>=4.5)
foreach(name module IN ZIP_LISTS names modules)
  option(CINFER_${name} "Decode with ${module} if it is found" ON)
  if(CINFER_${name})
    pkg_check_modules(${name} IMPORTED_TARGET GLOBAL ${module})
  endif()
  if(CINFER_${name} AND ${name}_FOUND)
    target_compile_definitions(cinfer_objects PUBLIC CI_WITH_${name})
    target_link_libraries(cinfer_objects PUBLIC PkgConfig::${name})
    set_property(TARGET cinfer_objects APPEND PROPERTY CINFER_REQUIRES ${module})
  endif()
endforeach()

# A fused multiply-add would change the last bit of a filter weight, and so a pixel here and there.
set_source_files_properties(resample.c TARGET_DIRECTORY cinfer_objects PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# Likewise a pixel on a mask's border, or an overlap at its limit, which must be the same on the CPU and the GPU.
set_source_files_properties(detect.c objects.c segment.c TARGET_DIRECTORY cinfer_objects
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(sift_boxes.cu sift_classes.cu sift_masks.cu TARGET_DIRECTORY cinfer_objects
                            PROPERTIES COMPILE_OPTIONS --fmad=false)
