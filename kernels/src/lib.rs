//! Arithmetic on slices and device buffers. Nothing here knows a model.

#[cfg(not(target_os = "linux"))]
compile_error!("Strata runs on Linux only. On Windows, build and run it inside WSL2.");
