// Each game object would make its own mirrored copy of every sprite that it meets, up to 2 MB. Here they pool them.
#include <map>
#include <mutex>
#include <tuple>

#include "access.h"

namespace {

using Images = std::vector<std::shared_ptr<void>>;

struct Sprites {
    Images plain, mirrored;
    std::vector<float> aspect_ratios;
    std::vector<int> theme_counts;
    std::vector<size_t> known;  // the entries that are filled
};

std::mutex mutex;
// By game, mode and restrict_themes. Never freed, since the engine's own images go first at exit.
auto& pools = *new std::map<std::tuple<const void*, int, bool>, Sprites>;

}  // namespace

void Game::on_new_sprite(void* object, int type, void* names) {
    Game& game = Hooks::owner_of(object);
    game.new_sprites_ = true;
    game.hooks_->original(slot::asset_for_type, type, names);
}

// Gives the pool the sprites that only this game has loaded, and takes the pool's for all others.
void Game::share_sprites() {
    if (member<bool>(object_, field::options_use_generated_assets)) return;
    auto& plain = member<Images>(object_, field::basic_assets);
    auto& mirrored = member<Images>(object_, field::basic_reflections);
    auto& aspect_ratios = member<std::vector<float>>(object_, field::asset_aspect_ratios);
    auto& theme_counts = member<std::vector<int>>(object_, field::asset_num_themes);
    const size_t num_types = theme_counts.size();

    std::lock_guard lock(mutex);
    Sprites& pool = pools[{hooks_->class_identity(), member<int>(object_, field::options_distribution_mode),
                           member<bool>(object_, field::options_restrict_themes)}];
    if (pool.plain.empty()) pool = {Images(plain.size()), Images(plain.size()), aspect_ratios, theme_counts, {}};
    for (size_t i = 0; new_sprites_ && i < plain.size(); i++) {
        if (!plain[i] || pool.plain[i]) continue;
        pool.plain[i] = plain[i];
        pool.mirrored[i] = mirrored[i];
        pool.aspect_ratios[i] = aspect_ratios[i];
        pool.theme_counts[i % num_types] = theme_counts[i % num_types];
        pool.known.push_back(i);
    }
    new_sprites_ = false;
    for (size_t i : pool.known) {
        if (mirrored[i] == pool.mirrored[i]) continue;
        plain[i] = pool.plain[i];
        mirrored[i] = pool.mirrored[i];
        aspect_ratios[i] = pool.aspect_ratios[i];
        theme_counts[i % num_types] = pool.theme_counts[i % num_types];
    }
}
