// afdlink's C++ API. docs/api.md describes it.
#pragma once

#include "afdlink/client/attention.h"
#include "afdlink/client/ffn.h"
