/* A queue of fixed-size items from any threads to one reader, with a descriptor to sleep on. It has no
 * bound of its own: senders post a bounded number of items for each request that was admitted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct mailbox mailbox;

mailbox *mailbox_create(size_t item_size);
void mailbox_free(mailbox *box);

/* Copies the item in. */
void mailbox_post(mailbox *box, const void *item);

/* Copies the oldest item out, or returns false at once. */
bool mailbox_take(mailbox *box, void *item);

/* Readable exactly while items wait. Poll it; never read it. */
int mailbox_fd(const mailbox *box);
