/* Passes one open file over a Unix socket, attached to one byte. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>

#ifndef MSG_NOSIGNAL
#define MSG_NOSIGNAL 0 /* Python ignores SIGPIPE */
#endif
#ifndef MSG_CMSG_CLOEXEC
#define MSG_CMSG_CLOEXEC 0
#endif

typedef union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
} Attachment;

/* Returns 0, or errno. */
static int pass_descriptor(int socket, int descriptor) {
    char byte = 0;
    Attachment attachment = {.room = {0}};
    struct iovec part = {&byte, 1};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &attachment, .msg_controllen = sizeof attachment};
    attachment.header.cmsg_level = SOL_SOCKET;
    attachment.header.cmsg_type = SCM_RIGHTS;
    attachment.header.cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(&attachment.header), &descriptor, sizeof(int));
    while (sendmsg(socket, &message, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) return errno;
    return 0;
}

/* Returns the descriptor, or -1. */
static int take_descriptor(int socket) {
    char byte;
    int descriptor = -1;
    Attachment attachment;
    struct iovec part = {&byte, 1};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &attachment, .msg_controllen = CMSG_LEN(sizeof(int))};
    while (recvmsg(socket, &message, MSG_CMSG_CLOEXEC) < 0)
        if (errno != EINTR) return -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    if (!MSG_CMSG_CLOEXEC && descriptor >= 0) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    return descriptor;
}
