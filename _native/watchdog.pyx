"""Kills this process when its parent has died. The thread that watches never needs the GIL."""

from posix.signal cimport SIG_SETMASK, kill, sigfillset, sigset_t
from posix.types cimport pid_t
from posix.unistd cimport getpid, getppid, usleep

from libc.signal cimport SIGKILL

import os

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t *thread, void *attributes, void *(*main)(void *) noexcept nogil, void *argument)
    int pthread_detach(pthread_t thread)
    int pthread_sigmask(int how, const sigset_t *signals, sigset_t *former)

cdef enum:
    PAUSE_MICROSECONDS = 200000


cdef void *watch(void *parent) noexcept nogil:
    while getppid() == <pid_t> <size_t> parent:
        usleep(PAUSE_MICROSECONDS)
    kill(getpid(), SIGKILL)
    return NULL


def start(size_t parent):
    """Starts the thread. It takes no signals, and a fork of this process does not have it."""
    cdef pthread_t thread
    cdef sigset_t every, former
    sigfillset(&every)
    pthread_sigmask(SIG_SETMASK, &every, &former)
    cdef int fault = pthread_create(&thread, NULL, watch, <void *> parent)
    pthread_sigmask(SIG_SETMASK, &former, NULL)
    if fault:
        raise OSError(fault, os.strerror(fault))
    pthread_detach(thread)
