// The bridge to OpenAI's compiled engine. Only the files that include layout.h know its insides.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

// One entry of the option list that libenv_make takes.
struct EngineOption {
    char name[128];
    int dtype;
    int count;
    void* data;
};

enum class Ending { none, terminated, truncated };

// One of the engine's game objects. Any thread may use it, one at a time.
class Game {
  public:
    explicit Game(void* object);
    ~Game();
    Game(const Game&) = delete;

    // Unlike the engine's own step, this draws nothing and leaves a finished level in place.
    Ending step(int action);
    // Starts an episode on this level, or on a random one if it is negative.
    void reset(int level);
    // Draws size x size pixels of 32-bit BGRX with the engine's own painter.
    void render(uint32_t* pixels, int size, bool smooth);

    float reward() const;
    bool level_complete() const;
    int level_seed() const;
    int prev_level_seed() const;

  private:
    struct Hooks;
    static void after_game_step(void* object);

    void* object_;
    std::unique_ptr<Hooks> hooks_;
    Ending ending_ = Ending::none;
    int timeout_ = 0;
};

// A set of new game objects, as the official package would make from the same options.
class Engine {
  public:
    static void load(const char* library_path);

    Engine(int num_games, EngineOption* options, int num_options);
    ~Engine();
    Engine(const Engine&) = delete;

    Game& game(int index) { return *games_[index]; }
    int save(int index, char* buffer, int capacity);
    void restore(int index, char* state, int length);

  private:
    void* handle_;
    std::vector<std::unique_ptr<Game>> games_;
};
