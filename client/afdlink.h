// afdlink's C++ API. docs/api.md describes it.
#pragma once

#include "afdlink/client/attention.h"
#include "afdlink/client/ffn.h"
#include "afdlink/client/gpu/attention.h"
#include "afdlink/client/gpu/ffn.h"
