// Pixel loops that give the same bytes as Qt 5.13's unsmoothed scaling, filling and blending.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

// Laid out as Qt's QRectF.
struct RectF {
    double x, y, width, height;
};

// Half-open, in pixels.
struct Box {
    int left, top, right, bottom;
};

// One axis of a shape: the screen pixels that it covers, and where they sample an image, in 16.16 fixed point.
struct Span {
    int begin, end;
    uint32_t source, step;
};

// What a rectangle is painted with: an image, or with no `pixels`, a colour.
struct Paint {
    const uint32_t* pixels;
    int64_t identity;  // the image's contents, or the colour
    int width, height;
    enum Kind : int64_t { colour, opaque, premultiplied } kind;

    Span across(const RectF& rect, int screen) const { return span(rect.x, rect.width, width, screen); }
    Span down(const RectF& rect, int screen) const { return span(rect.y, rect.height, height, screen); }

  private:
    Span span(double start, double length, int texels, int screen) const;
};

struct Shape {
    Paint paint;
    Span across, down;
};

constexpr int CANVAS_PADDING = 8;  // pixels past a canvas's end that the loops may rewrite

bool can_draw_fast();
void draw_shape(const Paint& paint, Span across, Span down, const Box& clip, uint32_t* canvas, int size);
void bgrx_to_rgb(const uint32_t* from, uint8_t* to, std::size_t count);
