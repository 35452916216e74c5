// Stands in for layers/kernels/parts/word_copy.cuh.
#pragma once

#include "kernels/parts/ptx.cuh"

void copy_word_async_if(uint32_t to, const void *from, bool wanted, Site site = {});
