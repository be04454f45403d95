// Pixel loops.
#pragma once

#include <cstddef>
#include <cstdint>

void bgrx_to_rgb(const uint32_t* from, uint8_t* to, std::size_t count);
