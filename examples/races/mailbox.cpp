// A group mailbox and its test. Build with -DREPAIRED for the repair.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

using namespace std::chrono_literals;

class Mailbox {
public:
    // The other rank's frame, or nothing if that rank did not come in time.
    std::optional<int> submit(int rank, int frame) {
        std::unique_lock lock(mutex_);
        frames_[rank] = frame;
        if (frames_.size() == 2) {
            auto frames = std::move(frames_);
            frames_.clear();
            replies_ = {{0, frames[1]}, {1, frames[0]}};
            done_ = true;
            changed_.notify_all();
        }
        const auto deadline = std::chrono::steady_clock::now() + 30s;
        while (!done_) {
            if (changed_.wait_until(lock, deadline) == std::cv_status::timeout) {
#ifdef REPAIRED
                if (done_) break;  // It was published while the wait regained the lock.
#endif
                std::fprintf(stderr, "rank %d: the batch is incomplete\n", rank);
                std::fprintf(stderr, "withdrawing frame %d\n", frames_.at(rank));
                frames_.erase(rank);
                return std::nullopt;
            }
        }
        return replies_.at(rank);
    }

private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::map<int, int> frames_, replies_;
    bool done_ = false;
};

int main() {
    Mailbox mailbox;
    std::optional<int> first, second;
    std::thread a([&] { first = mailbox.submit(0, 100); });
    std::thread b([&] { second = mailbox.submit(1, 101); });
    a.join();
    b.join();
    return first == 101 && second == 100 ? 0 : 1;
}
