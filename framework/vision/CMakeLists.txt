# stb is compiled in from its headers. libjpeg-turbo and libwebp are used where they are found.
find_path(STB_INCLUDE_DIR stb_image.h PATH_SUFFIXES stb REQUIRED)
target_include_directories(cinfer_objects SYSTEM PUBLIC ${STB_INCLUDE_DIR})

foreach(codec jpeg webp)
  string(TOUPPER ${codec} name)
  option(CINFER_${name} "Decode with lib${codec} if it is found" ON)
  if(CINFER_${name})
    pkg_check_modules(${name} IMPORTED_TARGET GLOBAL lib${codec})
  endif()
  if(CINFER_${name} AND ${name}_FOUND)
    target_compile_definitions(cinfer_objects PUBLIC CI_WITH_${name})
    target_link_libraries(cinfer_objects PUBLIC PkgConfig::${name})
    set_property(TARGET cinfer_objects APPEND PROPERTY CINFER_REQUIRES lib${codec})
  endif()
endforeach()

# A fused multiply-add would change the last bit of a filter weight, and so a pixel here and there.
set_source_files_properties(resample.c TARGET_DIRECTORY cinfer_objects PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
