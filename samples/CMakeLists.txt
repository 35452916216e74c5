# The samples see only cinfer.h, through the shared library.
function(add_sample name)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE cinfer::cinfer ${ARGN})
endfunction()

add_sample(classify)
add_sample(custom_layer)
add_sample(lenet)
add_sample(stream Threads::Threads)
add_sample(workers Threads::Threads)
if(CINFER_WITH_CUDA)
  add_sample(cuda_frames CUDA::cudart_static)
endif()
