/* Sends the images that workers ask for, a piece at each tick and only into links that have room, so that
 * neither the router's loop nor a link's other messages wait for a whole image. */
#pragma once

#include "router/cluster/attempt.h"

/* Queues an image, or starts it again. False if the generation has no such image. */
bool uploads_start(cluster *c, const generation *g, const worker *to, const Wire__WantPixels *want);

void uploads_tick(cluster *c);
