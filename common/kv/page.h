/* The unit in which KV is allocated, shared and moved. */
#pragma once

enum { PAGE_TOKENS = 64 };
