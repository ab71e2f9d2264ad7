//! Compressed request bodies.

use std::io::{self, Read};

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::StreamingDecoder;

use super::intake::Lease;
use crate::error::ApiError;

const STEP_BYTES: u64 = 256 << 10;

/// `encoding` is the request's `Content-Encoding`.
pub fn inflate(encoding: &str, mut bytes: &[u8], limit_bytes: usize, lease: &Lease) -> Result<Vec<u8>, ApiError> {
    let broken =
        |error: &dyn std::error::Error| ApiError::invalid(format!("the body is not valid {encoding}: {error}"));
    let mut plain = Vec::new();
    // A step at a time, so that a small body cannot take much memory unweighed.
    let mut drain = |decoder: &mut dyn Read| loop {
        let count = decoder.take(STEP_BYTES).read_to_end(&mut plain).map_err(|error: io::Error| broken(&error))?;
        if plain.len() > limit_bytes {
            return Err(ApiError::TooLarge { limit_bytes });
        }
        if count == 0 {
            return Ok(());
        }
        lease.grow(count)?;
    };
    match encoding {
        "gzip" | "x-gzip" => drain(&mut MultiGzDecoder::new(bytes))?,
        "deflate" => drain(&mut ZlibDecoder::new(bytes))?,
        "zstd" => {
            while !bytes.is_empty() {
                drain(&mut StreamingDecoder::new(&mut bytes).map_err(|error| broken(&error))?)?;
            }
        }
        _ => return Err(ApiError::UnknownEncoding),
    }
    Ok(plain)
}
