//! PNG, JPEG, WebP and GIF, as a viewer shows them.

use std::io::Cursor;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_PIXELS: u64 = 64_000_000;
const MAX_SIDE: u32 = 32_768;

/// A file's bytes, which may or may not be an image. In JSON it is base64.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ImageFile(Arc<[u8]>);

/// Each is a predicate of the image's name.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ImageError {
    #[error("is an image whose data is not valid base64")]
    Base64,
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

impl ImageFile {
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self(bytes.into())
    }

    /// Takes either alphabet, with or without padding and line breaks.
    pub fn from_base64(text: &str) -> Result<Self, ImageError> {
        let tidy = || {
            let digits = text.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=');
            let standard = |digit| match digit {
                b'-' => b'+',
                b'_' => b'/',
                other => other,
            };
            BASE64_STANDARD_NO_PAD.decode(Vec::from_iter(digits.map(standard)))
        };
        BASE64_STANDARD.decode(text).or_else(|_| tidy()).map(Self::new).map_err(|_| ImageError::Base64)
    }

    pub fn data_url(&self) -> Result<String, ImageError> {
        Ok(format!("data:{};base64,{}", self.format()?.to_mime_type(), BASE64_STANDARD.encode(&self.0)))
    }

    pub(crate) fn digest(&self) -> [u8; 32] {
        Sha256::digest(&self.0).into()
    }

    /// Width and height when upright. Decodes no pixels.
    pub(crate) fn size(&self) -> Result<[usize; 2], ImageError> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (decoder, orientation) = self.open()?;
        let (width, height) = decoder.dimensions();
        let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_turned { [height, width] } else { [width, height] }.map(|side| side as usize))
    }

    /// Upright, and on white where it is transparent. Of an animation, the first frame.
    pub(crate) fn decode(&self) -> Result<RgbImage, ImageError> {
        let (decoder, orientation) = self.open()?;
        // The JPEG decoder would fill what is missing with grey.
        if self.format()? == ImageFormat::Jpeg && !reaches_its_end(&self.0) {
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
    fn format(&self) -> Result<ImageFormat, ImageError> {
        image::guess_format(&self.0).ok().filter(ImageFormat::reading_enabled).ok_or(ImageError::Format)
    }

    fn open(&self) -> Result<(impl ImageDecoder, Orientation), ImageError> {
        let reader = ImageReader::with_format(Cursor::new(&*self.0), self.format()?);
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
}

impl From<ImageFile> for String {
    fn from(file: ImageFile) -> Self {
        BASE64_STANDARD.encode(file.0)
    }
}

impl TryFrom<String> for ImageFile {
    type Error = ImageError;

    fn try_from(text: String) -> Result<Self, ImageError> {
        Self::from_base64(&text)
    }
}

impl std::fmt::Debug for ImageFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "an image of {} bytes", self.0.len())
    }
}
