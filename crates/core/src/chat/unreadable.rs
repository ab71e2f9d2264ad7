//! What the model cannot read. Clients send their history for ever, so that is an error only in the newest message.
//! Anywhere else it becomes a note.

use super::{Conversation, Error, Message, Picture};
use crate::vision::ImageError;

/// `what` is such as "a PDF".
pub fn note(what: &str) -> String {
    format!("[Left out: {what}, which this model cannot read.]")
}

impl Conversation {
    /// The place of what the user has just said, which can still be taken back.
    pub fn newest(&self) -> Option<usize> {
        let place = self.messages.iter().rposition(|message| !matches!(message, Message::System(_)))?;
        matches!(&self.messages[place], Message::User(content) if !content.is_from_tools).then_some(place)
    }

    /// With a note for each older image that fails the `check`, which also gets the image's number.
    /// `None` if all pass.
    pub(super) fn with_notes(
        &self,
        check: impl Fn(usize, &Picture) -> Result<(), ImageError>,
    ) -> Result<Option<Self>, Error> {
        let problems =
            Vec::from_iter(self.pictures().enumerate().map(|(number, picture)| check(number, picture).err()));
        if problems.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut problems = problems.into_iter();
        let mut noted = self.clone();
        let newest = self.newest();
        for (place, message) in noted.messages.iter_mut().enumerate() {
            let (Message::User(content) | Message::ToolResult { content, .. }) = message else { continue };
            let text = std::mem::take(&mut content.text);
            let pictures = std::mem::take(&mut content.pictures);
            let mut done = 0;
            for ((at, picture), problem) in pictures.into_iter().zip(&mut problems) {
                content.append(text[done..at].to_string().into());
                done = at;
                match problem {
                    None => content.append(picture.into()),
                    Some(problem) if Some(place) == newest => return Err(picture.error(problem)),
                    Some(_) => content.append(note("an image").into()),
                }
            }
            content.append(text[done..].to_string().into());
        }
        Ok(Some(noted))
    }
}
