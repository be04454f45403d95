// The bridge's part in fast drawing: it lets our painter take over a game's walk through its grid.
#include <utility>

#include "access.h"
#include "canvas.h"

void Game::paint(Canvas& canvas, int size, const std::function<bool()>& draw_grid) {
    int& grid_width = member<int>(object_, field::grid_w);
    int& outside = member<int>(object_, field::out_of_bounds_object);
    const int kept[] = {grid_width, outside};
    draw_grid_ = &draw_grid;
    canvas_ = &canvas;
    paint_size_ = size;
    hooks_->divert(slot::theme_for_grid_obj, on_first_cell);
    hooks_->divert(slot::should_draw_entity, on_entity);

    const int screen[] = {0, 0, size - 1, size - 1};  // a QRect
    hooks_->original(slot::game_draw, canvas.qpainter(), screen);

    hooks_->undivert(slot::theme_for_grid_obj);
    hooks_->undivert(slot::should_draw_entity);
    grid_width = kept[0], outside = kept[1];
}

// The walk's first virtual call. If we draw the grid, the rest of the walk is made to find nothing.
int Game::on_first_cell(void* object, int type) {
    Game& game = Hooks::owner_of(object);
    game.hooks_->undivert(slot::theme_for_grid_obj);
    if ((*game.draw_grid_)()) {
        member<int>(object, field::grid_w) = 0;
        member<int>(object, field::out_of_bounds_object) = constant::INVALID_OBJ;
        game.hooks_->divert(slot::image_for_type, skip_cell);
    }
    return game.hooks_->original<int>(slot::theme_for_grid_obj, type);
}

int Game::skip_cell(void* object, int) {
    Hooks::owner_of(object).hooks_->undivert(slot::image_for_type);
    return -1;  // no image
}

bool Game::on_entity(void* object, const void* entity) {
    Game& game = Hooks::owner_of(object);
    const RectF r = call<RectF>(address::get_object_rect, object, entity);
    // No turn or stretch that a game gives a sprite takes it this far outside its rectangle.
    const double margin = std::abs(r.width) + std::abs(r.height) + 1, size = game.paint_size_;
    if (r.x > size + margin || r.y > size + margin || r.x + r.width < -margin || r.y + r.height < -margin) return false;
    return !game.draw_with_effects(entity) && game.hooks_->original<bool>(slot::should_draw_entity, entity);
}

// To turn or fade a sprite, a game saves and restores its painter. That is slow, and its reference counts are shared
// by all threads. So the game draws the entity plain, and the canvas adds the effects.
bool Game::draw_with_effects(const void* entity) {
    const void* fields = static_cast<const std::shared_ptr<void>*>(entity)->get();
    float &rotation = member<float>(fields, field::rotation), &alpha = member<float>(fields, field::alpha);
    if (rotation == 0 && alpha == 1) return false;
    if (hooks_->original<float>(slot::get_tile_aspect_ratio, entity) != 0) return false;
    const float kept[] = {std::exchange(rotation, 0), std::exchange(alpha, 1)};
    canvas_->effects = {kept[0] != 0, kept[0] * 180 / constant::PI, kept[1]};
    call(address::draw_entity, object_, canvas_->qpainter(), entity);
    canvas_->effects = {};
    rotation = kept[0], alpha = kept[1];
    return true;
}

GridView Game::grid_view() const {
    auto real = [&](size_t offset) { return member<float>(object_, offset); };
    GridView view{real(field::unit),
                  real(field::view_dim),
                  real(field::x_off),
                  real(field::y_off),
                  0,
                  0,
                  member<int>(object_, field::main_width),
                  member<int>(object_, field::main_height)};
    if (member<bool>(object_, field::options_center_agent)) {
        // A moving camera sees one cell past each edge of the screen, with its bounds cut towards zero.
        const float reach = real(field::visibility) / 2.0 + 1;
        view.x = int(real(field::center_x) - reach);
        view.y = int(real(field::center_y) - reach);
        view.columns = int(real(field::center_x) + reach) - view.x + 1;
        view.rows = int(real(field::center_y) + reach) - view.y + 1;
    }
    return view;
}

void Game::list_cells(const GridView& view, std::vector<int>& types) const {
    const int width = member<int>(object_, field::grid_w), height = member<int>(object_, field::grid_h);
    const int* grid = member<std::vector<int>>(object_, field::grid_data).data();
    types.assign(view.columns * view.rows, member<int>(object_, field::out_of_bounds_object));
    const int left = std::max(view.x, 0), right = std::min(view.x + view.columns, width);
    for (int y = std::max(view.y, 0); left < right && y < std::min(view.y + view.rows, height); y++)
        std::copy(grid + y * width + left, grid + y * width + right,
                  &types[(y - view.y) * view.columns + left - view.x]);
}

RectF Game::cell_rect(const GridView& view, int column, int row) const {
    const float left = view.x + column, top = view.y + row + 1;  // the world's y points up
    return call<RectF>(address::get_screen_rect, object_, left, top, 1.f, 1.f, constant::RENDER_EPS);
}

void Game::draw_cell(void* qpainter, RectF rect, int type) {
    if (type == constant::INVALID_OBJ) return;
    const int theme = hooks_->original<int>(slot::theme_for_grid_obj, type);
    const float rotation = 0, opacity = 1, tile_ratio = 0;
    call(address::draw_image, object_, qpainter, &rect, rotation, false, type, theme, opacity, tile_ratio);
}
