// Draws a game's frame quickly, byte for byte as the engine's own painter would.
#pragma once

#include <vector>

#include "canvas.h"
#include "engine.h"

// How one type of grid cell looks.
struct Tile {
    int type;
    enum { blank, whole_cell, other } look;
    Paint paint;
};

// All that a frame draws up to and including its grid.
struct Scenery {
    std::vector<Shape> under;  // the background, and entities below the grid
    GridView view;
    std::vector<int> cells;
    std::vector<Tile> tiles;
};

// An env's last scenery and, once its camera has stood still, the pixels of it.
struct Backdrop {
    Scenery scenery{};
    std::vector<uint32_t> pixels;
    bool drawn = false;
};

// One for each thread.
class Painter final : Canvas::Listener {
  public:
    explicit Painter(int size) : size_(size), screen_{0, 0, size, size}, clip_(screen_), canvas_(size, *this) {}
    const uint32_t* draw(Game& game, Backdrop& backdrop);

  private:
    void on_rectangle(const Paint& paint, const RectF& rect) override;
    bool on_other_shape() override;

    bool draw_scenery(Game& game, Backdrop& backdrop);
    bool identify_tiles(Game& game);
    bool same_but_for_cells(const Scenery& old) const;
    Box changed_cells(Game& game, const Scenery& old) const;
    void draw_under(const Box& clip);
    void draw_cells(Game& game, const Box& clip);
    void stop_holding();

    const int size_;
    const Box screen_;
    Box clip_;
    Canvas canvas_;
    // Shapes are held until the grid is reached, since the backdrop may have them already.
    enum { holding, probing, drawing } mode_ = drawing;
    Scenery scenery_{};
    struct {
        int shapes;
        bool plain;
        Paint paint;
        RectF rect;
    } probe_{};
    std::vector<RectF> lines_;  // entry i has column i's x and row i's y
    std::vector<Span> spans_;
};
