#include "canvas.h"

#include "access.h"

struct Canvas::Hooks : Diversion<Canvas, slot::raster_count> {
    using Diversion::Diversion;
};

Canvas::Canvas(int size, Listener& listener) : listener_(listener), pixels_(size_t(size) * size + CANVAS_PADDING) {
    void* const no_cleanup = nullptr;
    call(address::image_construct, image_, pixels(), size, size, 4 * size, constant::Format_RGB32, no_cleanup,
         no_cleanup);
    call(address::painter_construct, painter_, image_);
    hooks_ = std::make_unique<Hooks>(this, call<void*>(address::painter_engine, painter_));
    hooks_->divert(slot::draw_image, on_image);
    hooks_->divert(slot::fill_rect, on_fill);
    hooks_->divert(slot::draw_ellipse, pass_to_qt<slot::draw_ellipse, const RectF*>);
    hooks_->divert(slot::draw_lines, pass_to_qt<slot::draw_lines, const void*, int>);
}

Canvas::~Canvas() {
    hooks_.reset();
    call(address::painter_destruct, painter_);
    call(address::image_destruct, image_);
}

template <std::size_t Slot, class... Args>
void Canvas::pass_to_qt(void* engine, Args... args) {
    Canvas& canvas = Hooks::owner_of(engine);
    if (canvas.listener_.on_other_shape()) canvas.hooks_->original(Slot, args...);
}

bool Canvas::is_plain(const RectF& rect) const {
    constexpr double largest = 0x7fff;  // past this Qt's fixed point gives out, and it draws another way
    return rect.width > 0 && rect.height > 0 && rect.width < largest && rect.height < largest &&
           call<double>(address::painter_opacity, painter_) == 1 &&
           !call<int>(address::transform_type, call<const void*>(address::painter_transform, painter_));
}

void Canvas::draw_with_effects(RectF rect, const void* image, const RectF* part, int flags) {
    if (!listener_.on_other_shape()) return;
    if (effects.opacity != 1) call(address::painter_set_opacity, painter_, effects.opacity);
    if (effects.turned) {
        const double centre[] = {rect.x + rect.width / 2, rect.y + rect.height / 2};
        call(address::painter_translate, painter_, centre);
        call(address::painter_rotate, painter_, effects.degrees);
        rect.x = -rect.width / 2, rect.y = -rect.height / 2;
    }
    hooks_->original(slot::draw_image, &rect, image, part, flags);
    if (effects.turned) call(address::painter_reset_transform, painter_);
    if (effects.opacity != 1) call(address::painter_set_opacity, painter_, 1.0);
}

// The games always draw a whole image, so `part` gives its size.
void Canvas::on_image(void* engine, const RectF* rect, const void* image, const RectF* part, int flags) {
    Canvas& canvas = Hooks::owner_of(engine);
    if (canvas.effects.turned || canvas.effects.opacity != 1)
        return canvas.draw_with_effects(*rect, image, part, flags);
    const int format = call<int>(address::image_format, image);
    const bool opaque = format == constant::Format_RGB32;
    const bool scaled = (rect->width != part->width || rect->height != part->height) && part->width > 1;
    if (!scaled || !(opaque || format == constant::Format_ARGB32_Premultiplied) || !canvas.is_plain(*rect))
        return pass_to_qt<slot::draw_image>(engine, rect, image, part, flags);
    const Paint paint{call<const uint32_t*>(address::image_bits, image), call<int64_t>(address::image_cache_key, image),
                      int(part->width), int(part->height), opaque ? Paint::opaque : Paint::premultiplied};
    canvas.listener_.on_rectangle(paint, *rect);
}

void Canvas::on_fill(void* engine, const RectF* rect, const void* colour) {
    Canvas& canvas = Hooks::owner_of(engine);
    const uint32_t argb = call<uint32_t>(address::color_rgba, colour);
    if (argb >> 24 != 0xff || !canvas.is_plain(*rect)) return pass_to_qt<slot::fill_rect>(engine, rect, colour);
    canvas.listener_.on_rectangle({nullptr, argb, 0, 0, Paint::colour}, *rect);
}
