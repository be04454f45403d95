#include "pool.h"

#include <immintrin.h>

#include <chrono>
#include <utility>

Pool::Pool(int num_items, int num_threads) : num_items_(num_items), shares_(num_threads) {
    for (int thread = 0; thread < num_threads; thread++) {
        shares_[thread].begin = num_items * thread / num_threads;
        shares_[thread].next = shares_[thread].end = num_items * (thread + 1) / num_threads;
    }
    try {
        for (int thread = 1; thread < num_threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    started_.notify_all();
    for (auto& worker : workers_) worker.join();
}

// Spins for about as long as waking up would take, then sleeps, so that idle workers cost training nothing.
template <class Condition>
void Pool::wait(std::condition_variable& signal, Condition ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(60);
    do {
        if (ready()) return;
        _mm_pause();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    signal.wait(lock, ready);
}

void Pool::run(const Task& task) {
    if (workers_.empty()) {
        for (int item = 0; item < num_items_; item++) task(item, 0);
        return;
    }
    task_ = &task;
    unfinished_ = num_items_;
    for (auto& share : shares_) share.next = share.begin;
    {
        std::lock_guard lock(mutex_);
        round_++;
    }
    started_.notify_all();
    work(0);
    // Items are counted, not workers: one that has not woken up yet holds nobody back.
    wait(finished_, [&] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::serve(int thread) {
    for (unsigned seen = 0;;) {
        wait(started_, [&] { return stopping_ || round_ != seen; });
        if (stopping_) return;
        seen = round_;
        work(thread);
    }
}

void Pool::work(int thread) {
    int done = 0;
    for (size_t turn = 0; turn < shares_.size(); turn++) {
        Share& share = shares_[(thread + turn) % shares_.size()];
        for (int item; share.next < share.end && (item = share.next++) < share.end; done++) {
            try {
                (*task_)(item, thread);
            } catch (...) {
                std::lock_guard lock(mutex_);
                failure_ = std::current_exception();
            }
        }
    }
    if (done && (unfinished_ -= done) == 0 && thread != 0) {
        std::lock_guard lock(mutex_);
        finished_.notify_one();
    }
}
