/* Part of preload.c: timed waits that are not raced. Each is logged, so that the result names it.
 *
 * One that lasts until a time of day must not be longer by the jump of the clocks.
 */

#define UNRACED(type, name, is_timed, parameters, ...) \
    type name parameters                               \
    {                                                  \
        struct timespec space __attribute__((unused)); \
        if (is_timed)                                  \
            NOT_RACED(#name);                          \
        return NEXT(name)(__VA_ARGS__);                \
    }
#define UNTIL(name, clock, parameters, ...) \
    UNRACED(int, name, deadline, parameters, __VA_ARGS__, real_deadline(clock, deadline, &space))
#define DEADLINE const struct timespec *deadline
#define LIMIT const struct timespec *limit

UNTIL(pthread_rwlock_timedrdlock, CLOCK_REALTIME, (pthread_rwlock_t *l, DEADLINE), l)
UNTIL(pthread_rwlock_timedwrlock, CLOCK_REALTIME, (pthread_rwlock_t *l, DEADLINE), l)
UNTIL(pthread_rwlock_clockrdlock, c, (pthread_rwlock_t *l, clockid_t c, DEADLINE), l, c)
UNTIL(pthread_rwlock_clockwrlock, c, (pthread_rwlock_t *l, clockid_t c, DEADLINE), l, c)
UNTIL(pthread_timedjoin_np, CLOCK_REALTIME, (pthread_t t, void **r, DEADLINE), t, r)
UNTIL(pthread_clockjoin_np, c, (pthread_t t, void **r, clockid_t c, DEADLINE), t, r, c)
UNTIL(cnd_timedwait, CLOCK_REALTIME, (void *cond, void *mutex, DEADLINE), cond, mutex)
UNTIL(mtx_timedlock, CLOCK_REALTIME, (void *mutex, DEADLINE), mutex)
UNTIL(mq_timedsend, CLOCK_REALTIME, (int q, const char *m, size_t n, unsigned p, DEADLINE), q, m, n, p)
UNRACED(ssize_t, mq_timedreceive, deadline, (int q, char *m, size_t n, unsigned *p, DEADLINE), q, m,
        n, p, real_deadline(CLOCK_REALTIME, deadline, &space))
UNRACED(int, sigtimedwait, is_timed(limit), (const sigset_t *s, siginfo_t *i, LIMIT), s, i, limit)
UNRACED(int, semtimedop, is_timed(limit), (int id, void *ops, size_t n, LIMIT), id, ops, n, limit)
UNRACED(int, epoll_pwait2, is_timed(limit),
        (int e, struct epoll_event *v, int n, LIMIT, const sigset_t *mask), e, v, n, limit, mask)

int setsockopt(int fd, int level, int option, const void *value, socklen_t size)
{
    if (level == SOL_SOCKET && (option == SO_RCVTIMEO || option == SO_SNDTIMEO))
        NOT_RACED("a socket's SO_RCVTIMEO or SO_SNDTIMEO");
    return NEXT(setsockopt)(fd, level, option, value, size);
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *until, struct timespec *left)
{
    struct timespec space;
    if (flags & TIMER_ABSTIME)
        until = real_deadline(clock, until, &space);
    return NEXT(clock_nanosleep)(clock, flags, until, left);
}

int timerfd_settime(int fd, int flags, const struct itimerspec *timer, struct itimerspec *old)
{
    struct itimerspec real = *timer;
    struct timespec space;
    if (is_timed(&timer->it_value)) {
        NOT_RACED("timerfd_settime");
        /* Its clock is not known here, but any near time is before the end of the longest one. */
        if (flags & TFD_TIMER_ABSTIME)
            real.it_value = *real_deadline(CLOCK_REALTIME, &timer->it_value, &space);
    }
    return NEXT(timerfd_settime)(fd, flags, &real, old);
}
