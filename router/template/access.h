/* `a.b`, `a[b]` and `a[b:c:d]`, by the rules of Jinja's immutable sandbox. What is missing is undefined. */
#pragma once

#include "router/template/value.h"

/* Prefers a method to an item, so `schema.items` is a method even if `schema` has such a key. */
value access_attribute(runtime *rt, value object, value name);

/* Prefers an item to a method. */
value access_item(runtime *rt, value object, value key);

/* Follows a filter's `attribute` argument, such as "function.name" or 0. A step that is undefined becomes
 * `fallback`, if that is given. */
value access_path(runtime *rt, value object, value path, value fallback);

value access_slice(runtime *rt, value object, value start, value stop, value step);
