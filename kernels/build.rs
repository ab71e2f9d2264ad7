//! Every other crate depends on this one, so off Linux this is the build's only error.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        println!("cargo::error=Strata runs on Linux only. On Windows, build and run it inside WSL2.");
    }
}
