// Runs one function over a fixed number of items, on the calling thread and some workers.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

class Pool {
  public:
    using Task = std::function<void(int item, int thread)>;

    Pool(int num_items, int num_threads);
    ~Pool();
    // Returns when every item is done, and throws what a task threw.
    void run(const Task& task);

  private:
    // Each thread starts on its own share, which keeps an item in one core's cache, then helps with the others'.
    struct alignas(64) Share {
        std::atomic<int> next;
        int begin, end;
    };
    void serve(int thread);
    void work(int thread);
    void stop();
    template <class Condition>
    void wait(std::condition_variable& signal, Condition ready);

    const int num_items_;
    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    const Task* task_ = nullptr;
    std::exception_ptr failure_;
    alignas(64) std::atomic<int> unfinished_{0};
    alignas(64) std::atomic<unsigned> round_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable started_, finished_;
};
