#include "base/mailbox.h"

#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/buf.h"
#include "base/error.h"

struct mailbox {
    pthread_mutex_t lock;
    int fd;
    size_t item_size, taken_bytes;
    buf items;
};

mailbox *mailbox_create(size_t item_size)
{
    mailbox *box = xcalloc(1, sizeof *box);
    pthread_mutex_init(&box->lock, NULL);
    box->item_size = item_size;
    box->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    CHECK(box->fd >= 0);
    return box;
}

void mailbox_free(mailbox *box)
{
    if (!box)
        return;
    close(box->fd);
    pthread_mutex_destroy(&box->lock);
    buf_free(&box->items);
    free(box);
}

void mailbox_post(mailbox *box, const void *item)
{
    pthread_mutex_lock(&box->lock);
    if (!box->items.length)
        CHECK(eventfd_write(box->fd, 1) == 0);
    buf_append(&box->items, item, box->item_size);
    pthread_mutex_unlock(&box->lock);
}

bool mailbox_take(mailbox *box, void *item)
{
    pthread_mutex_lock(&box->lock);
    bool found = box->items.length > 0;
    if (found) {
        memcpy(item, box->items.data + box->taken_bytes, box->item_size);
        box->taken_bytes += box->item_size;
        if (2 * box->taken_bytes >= box->items.length) {
            buf_drop_front(&box->items, box->taken_bytes);
            box->taken_bytes = 0;
        }
        eventfd_t count;
        if (!box->items.length)
            CHECK(eventfd_read(box->fd, &count) == 0);
    }
    pthread_mutex_unlock(&box->lock);
    return found;
}

int mailbox_fd(const mailbox *box)
{
    return box->fd;
}
