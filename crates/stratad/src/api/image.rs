//! An image part, in any dialect's shape. Its bytes must be in the request: nothing is fetched or opened for a client.

use data_url::forgiving_base64;
use strata_core::chat::Picture;
use strata_core::protocol::ImageFile;

use super::field::Field;
use crate::error::ApiError;

const ADVICE: &str = "send the image itself, as base64 or as a data URL (data:image/png;base64,...)";

pub fn is_image(part: &Field) -> bool {
    matches!(part.kind(), Some("image" | "image_url" | "input_image" | "computer_screenshot"))
}

pub fn read(part: &Field) -> Result<Picture, ApiError> {
    // MCP tools put `data` into the part itself.
    let mut source = part.any(&["image_url", "source", "data"]);
    if source.value.is_object() {
        source = source.any(&["url", "data"]);
    }
    let Some(text) = source.text()?.map(str::trim) else {
        return Err(part.error(format_args!("is an image without data, and this server stores no files; {ADVICE}")));
    };
    // Clients leave out `;base64`, or put parameters after it, so a data URL's header is not read.
    let digits = match text.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("data") => {
            rest.split_once(',').map_or(rest, |(_, data)| data)
        }
        None if !text.contains('.') => text,
        _ => {
            let problem = "names an image by a URL or a path, which this server never fetches or opens";
            return Err(part.error(format_args!("{problem}; {ADVICE}")));
        }
    };
    // They use either of base64's alphabets.
    let standard = digits.replace('-', "+").replace('_', "/");
    let bytes = forgiving_base64::decode_to_vec(standard.as_bytes())
        .map_err(|_| part.error("is an image whose data is not valid base64"))?;
    Ok(Picture { name: part.path().into(), file: ImageFile::new(bytes) })
}
