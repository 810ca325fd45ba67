// other_waits KIND REACTION: a timed wait on a futex or on files is woken. If it times out, the
// program crashes, or else checks that the completion has not been lost.
#include <atomic>
#include <cassert>
#include <csignal>
#include <cstdio>
#include <future>
#include <linux/futex.h>
#include <poll.h>
#include <semaphore>
#include <string>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <thread>
#include <unistd.h>
using namespace std::chrono_literals;

static std::atomic<bool> waiting;

static void until_main_sleeps()
{
    for (int seen = 0; seen < 3; usleep(1000)) {
        char state = 'R';
        bool began = waiting;
        FILE *stat = fopen("/proc/self/stat", "r");
        seen = fscanf(stat, "%*[^)]) %c", &state) == 1 && began && state == 'S' ? seen + 1 : 0;
        fclose(stat);
    }
}

int main(int, char **words)
{
    std::string kind = words[1], reaction = words[2];
    std::promise<void> promise;
    auto future = promise.get_future();
    std::counting_semaphore<> semaphore(0);
    int word = 0, ends[2], epoll = epoll_create1(0);
    timespec hour{3600, 0};
    assert(pipe(ends) == 0);
    epoll_event event{EPOLLIN | EPOLLET, {}};
    epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &event);
    std::thread worker([&] {
        until_main_sleeps();
        promise.set_value();
        semaphore.release();
        __atomic_store_n(&word, 1, __ATOMIC_SEQ_CST);
        syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1);
        assert(write(ends[1], "x", 1) == 1);
    });
    auto start = std::chrono::steady_clock::now();
    bool done = true;
    waiting = true;
    if (kind == "future") {
        done = future.wait_for(1h) == std::future_status::ready;
    } else if (kind == "semaphore") {
        done = semaphore.try_acquire_for(1h);
    } else if (kind == "futex") {
        done = syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &hour) == 0 || errno != ETIMEDOUT;
    } else if (kind == "poll") {
        pollfd file{ends[0], POLLIN, 0};
        done = poll(&file, 1, 3600000);
        assert(done == bool(file.revents));
    } else if (kind == "select") {
        fd_set files;
        FD_ZERO(&files);
        FD_SET(ends[0], &files);
        timeval left{3600, 0};
        done = select(ends[0] + 1, &files, nullptr, nullptr, &left);
        assert(done == bool(FD_ISSET(ends[0], &files)) && done == bool(left.tv_sec));
    } else if (kind == "epoll") {
        done = epoll_wait(epoll, &event, 1, 3600000);
    }
    worker.join();
    assert(done == (std::chrono::steady_clock::now() - start < 1h));
    if (reaction == "unraced") {
        sigset_t signals;
        sigemptyset(&signals);
        timespec moment{0, 1000};
        sigtimedwait(&signals, nullptr, &moment);
    }
    if (!done && reaction == "crash")
        raise(SIGSEGV);
    assert(future.wait_for(0s) == std::future_status::ready);
    assert(semaphore.try_acquire() == (kind != "semaphore" || !done));
    assert(epoll_wait(epoll, &event, 1, 0) == (kind != "epoll" || !done));
}
