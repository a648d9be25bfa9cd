// A module is gated as it is loaded, so no cache of the program's can serve a kernel past the rewriter.
#pragma once
#include "session.h"

namespace cotenant {

// Loads the gated twin of a cubin that carries its PTX. Returns false, having done nothing, if there is none.
bool load_gated(CUmodule* module, const void* image);
bool load_gated_file(CUmodule* module, const char* path);

// Loads kernels of tenants/stand_ins.
void load_stand_in(CUmodule* module, const char* request);

void found_function(CUmodule module, CUfunction function, const char* name);
void unloading(CUmodule module);

}  // namespace cotenant
