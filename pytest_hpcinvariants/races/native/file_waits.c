/* Part of preload.c: timed waits for files, by poll, select and epoll.
 *
 * A wait that loses reports no file, as if its time had run out just before one became ready.
 * A file that is ready at once never loses.
 */

static const struct timespec NO_TIME = {0, 0};

static bool is_timed(const struct timespec *limit)
{
    return state && limit && (limit->tv_sec > 0 || limit->tv_nsec > 0);
}

/* Takes the number of files that a real wait gave. */
static bool files_lose(const struct wait *wait, int ready)
{
    return loses(wait, ready > 0 ? 0 : ready == 0 ? ETIMEDOUT : errno);
}

int ppoll(struct pollfd *files, nfds_t count, const struct timespec *limit, const sigset_t *mask)
{
    struct timespec deadline, left;
    if (!is_timed(limit))
        return NEXT(ppoll)(files, count, limit, mask);
    int ready = NEXT(ppoll)(files, count, &NO_TIME, mask);
    if (ready)
        return ready;
    struct wait wait = wait_for(limit, &deadline);
    ready = NEXT(ppoll)(files, count, time_left(&wait, limit, &left), mask);
    if (!files_lose(&wait, ready))
        return ready;
    for (nfds_t i = 0; i < count; i++)
        files[i].revents = 0;
    return 0;
}

int poll(struct pollfd *files, nfds_t count, int milliseconds)
{
    struct timespec limit = timespec_of(milliseconds * (SECOND / 1000));
    return milliseconds > 0 ? ppoll(files, count, &limit, NULL)
                            : NEXT(poll)(files, count, milliseconds);
}

/* What _FORTIFY_SOURCE makes of a call to poll. */
int __poll_chk(struct pollfd *files, nfds_t count, int milliseconds, size_t size)
{
    if (size / sizeof *files < count)
        abort();
    return poll(files, count, milliseconds);
}

int pselect(int count, fd_set *reads, fd_set *writes, fd_set *errors, const struct timespec *limit,
            const sigset_t *mask)
{
    if (!is_timed(limit) || count < 0 || count > FD_SETSIZE)
        return NEXT(pselect)(count, reads, writes, errors, limit, mask);
    fd_set *sets[] = {reads, writes, errors}, copies[3];
    size_t size = (size_t)(count + NFDBITS - 1) / NFDBITS * sizeof(fd_mask);
    struct timespec deadline, left;
    memset(copies, 0, sizeof copies);
    for (int i = 0; i < 3; i++)
        if (sets[i])
            memcpy(&copies[i], sets[i], size);
    int ready = NEXT(pselect)(count, &copies[0], &copies[1], &copies[2], &NO_TIME, mask);
    if (ready)
        return ready < 0 ? ready : NEXT(pselect)(count, reads, writes, errors, limit, mask);
    struct wait wait = wait_for(limit, &deadline);
    ready = NEXT(pselect)(count, reads, writes, errors, time_left(&wait, limit, &left), mask);
    if (!files_lose(&wait, ready))
        return ready;
    for (int i = 0; i < 3; i++)
        if (sets[i])
            memset(sets[i], 0, size);
    return 0;
}

int select(int count, fd_set *reads, fd_set *writes, fd_set *errors, struct timeval *time)
{
    if (!state || !time || time->tv_sec < 0 || time->tv_sec > FOREVER || time->tv_usec < 0)
        return NEXT(select)(count, reads, writes, errors, time);
    struct timespec limit = timespec_of(time->tv_sec * SECOND + time->tv_usec * 1000);
    int64_t end = real_now(CLOCK_MONOTONIC) + jumped() + nanoseconds(&limit);
    int ready = pselect(count, reads, writes, errors, &limit, NULL);
    /* On Linux, select gives back the time that is left. */
    int64_t left = end - real_now(CLOCK_MONOTONIC) - jumped();
    left = ready && left > 0 ? left : 0;
    *time = (struct timeval){left / SECOND, left % SECOND / 1000};
    return ready;
}

/* It waits for the epoll's own descriptor. Events that it had fetched could not be put back. */
int epoll_pwait(int epoll, struct epoll_event *events, int most, int milliseconds,
                const sigset_t *mask)
{
    if (!state || milliseconds <= 0)
        return NEXT(epoll_pwait)(epoll, events, most, milliseconds, mask);
    struct pollfd file = {epoll, POLLIN, 0};
    int64_t end = real_now(CLOCK_MONOTONIC) + jumped() + milliseconds * (SECOND / 1000);
    for (;;) {
        int ready = NEXT(epoll_pwait)(epoll, events, most, 0, mask);
        int64_t left = end - real_now(CLOCK_MONOTONIC) - jumped();
        if (ready || left <= 0)
            return ready;
        struct timespec limit = timespec_of(left);
        if ((ready = ppoll(&file, 1, &limit, mask)) <= 0)
            return ready;
    }
}

int epoll_wait(int epoll, struct epoll_event *events, int most, int milliseconds)
{
    return epoll_pwait(epoll, events, most, milliseconds, NULL);
}
