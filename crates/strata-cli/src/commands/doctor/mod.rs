mod gpus;
mod machine;
mod service;

use serde::Serialize;

use super::Output;
use crate::daemon::Target;
use crate::error::Error;

#[derive(clap::Args)]
pub struct Arguments {
    /// The port that stratad is to listen on
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Finding {
    subject: &'static str,
    text: String,
    #[serde(flatten)]
    verdict: Verdict,
}

/// Whatever is not in order comes with its remedy.
#[derive(Serialize)]
#[serde(tag = "verdict", content = "remedy", rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Strata runs, but not as well as it could.
    Warning(String),
    Problem(String),
}

impl Finding {
    fn ok(subject: &'static str, text: impl Into<String>) -> Self {
        Self { subject, text: text.into(), verdict: Verdict::Ok }
    }

    fn warning(subject: &'static str, text: impl Into<String>, remedy: &str) -> Self {
        Self { subject, text: text.into(), verdict: Verdict::Warning(remedy.into()) }
    }

    fn problem(subject: &'static str, text: impl Into<String>, remedy: &str) -> Self {
        Self { subject, text: text.into(), verdict: Verdict::Problem(remedy.into()) }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        let (label, remedy) = match &self.verdict {
            Verdict::Ok => ("ok", None),
            Verdict::Warning(remedy) => ("warning", Some(remedy)),
            Verdict::Problem(remedy) => ("PROBLEM", Some(remedy)),
        };
        let remedy = remedy.map(|remedy| format!("{:18}-> {remedy}", ""));
        [format!("{label:<9}{:<9}{}", self.subject, self.text)].into_iter().chain(remedy)
    }
}

pub async fn run(target: &Target, Arguments { port, output }: Arguments) -> Result<(), Error> {
    let (sockets, daemons) = service::sockets(target).await;
    let (memory, available_bytes) = machine::memory(&daemons);
    let mut findings = vec![machine::cpu(), memory];
    findings.extend(gpus::findings());
    findings.push(machine::disk());
    findings.extend(sockets);
    findings.push(service::port(port, &daemons));
    findings.extend(machine::models(available_bytes, &daemons));
    output.show(&findings, findings.iter().flat_map(Finding::lines))?;
    if findings.iter().any(|finding| matches!(finding.verdict, Verdict::Problem(_))) {
        return Err(Error::Failed("there are problems to mend".into()));
    }
    Ok(())
}
