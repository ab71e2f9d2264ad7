//! PNG, JPEG, WebP and GIF, as a viewer shows them.

use std::io::Cursor;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};

use crate::protocol::ImageFile;

const MAX_PIXELS: u64 = 64_000_000;
const MAX_SIDE: u32 = 32_768;

/// Each is a predicate of the image's name.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ImageError {
    #[error("is not a PNG, JPEG, WebP or GIF image; convert it to one of those")]
    Format,
    #[error("is a broken image: {0}")]
    Broken(String),
    #[error(
        "is an image of {0} x {1} pixels, over the limit of {MAX_PIXELS} pixels or {MAX_SIDE} a side; scale it down"
    )]
    TooLarge(u32, u32),
    #[error("is an image, and this server reads only text; start stratad with --vision")]
    VisionOff,
    #[error("is an image, and --vision found no encoder for this model; name one with --mmproj, or load another model")]
    NoEncoder,
    #[error("is one of {images} images, over the limit of {limit}")]
    TooMany { images: usize, limit: usize },
}

fn broken(error: image::ImageError) -> ImageError {
    ImageError::Broken(error.to_string())
}

/// Whether a JPEG has its closing marker. The segments before the pixels are skipped, since a thumbnail has one too.
fn reaches_its_end(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const FILL: u8 = 0xFF;
    let mut rest = &jpeg[2..];
    while let &[0xFF, marker, high, low, ..] = rest
        && ![START_OF_SCAN, FILL].contains(&marker)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == [0xFF, 0xD9])
}

pub fn data_url(file: &ImageFile) -> Result<String, ImageError> {
    Ok(format!("data:{};base64,{}", format(file)?.to_mime_type(), BASE64_STANDARD.encode(file.bytes())))
}

/// Width and height when upright. Decodes no pixels.
pub(crate) fn dimensions(file: &ImageFile) -> Result<[usize; 2], ImageError> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if is_turned { [height, width] } else { [width, height] }.map(|side| side as usize))
}

/// Upright, and on white where it is transparent. Of an animation, the first frame.
pub(crate) fn decode(file: &ImageFile) -> Result<RgbImage, ImageError> {
    let (decoder, orientation) = open(file)?;
    // The JPEG decoder would fill what is missing with grey.
    if format(file)? == ImageFormat::Jpeg && !reaches_its_end(file.bytes()) {
        return Err(ImageError::Broken("the JPEG file is cut off".into()));
    }
    let mut image = DynamicImage::from_decoder(decoder).map_err(broken)?;
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colours @ .., alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb(colours.map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}

/// By the bytes, because clients often state the wrong media type.
fn format(file: &ImageFile) -> Result<ImageFormat, ImageError> {
    image::guess_format(file.bytes()).ok().filter(ImageFormat::reading_enabled).ok_or(ImageError::Format)
}

fn open(file: &ImageFile) -> Result<(impl ImageDecoder, Orientation), ImageError> {
    let reader = ImageReader::with_format(Cursor::new(file.bytes()), format(file)?);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    if width.min(height) == 0 {
        return Err(ImageError::Broken("it has no pixels".into()));
    }
    if width.max(height) > MAX_SIDE || u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(ImageError::TooLarge(width, height));
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}
