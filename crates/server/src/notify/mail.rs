//! Messages by SMTP.

use anyhow::{Context, Result};
use lettre::message::Mailbox;
use lettre::message::header::ContentType;
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};
use neap_spec::Mail;

use super::message::Message;
use super::{TIMEOUT, Undelivered};

#[derive(Clone)]
pub(crate) struct Mailer {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
}

impl Mailer {
    pub fn new(Mail { url, from }: &Mail) -> Result<Self> {
        // A password never crosses the network in the clear.
        let needs_tls = url.starts_with("smtp://") && url.contains('@') && !url.contains("?tls=");
        let url = if needs_tls { format!("{url}?tls=required") } else { url.clone() };
        let transport =
            AsyncSmtpTransport::<Tokio1Executor>::from_url(&url).context("`mail.url` is not an SMTP URL")?;
        Ok(Self {
            transport: transport.timeout(Some(TIMEOUT)).build(),
            from: from.parse().context("`mail.from` is not an address")?,
        })
    }

    pub(super) async fn send(&self, to: &[String], message: &Message) -> Result<(), Undelivered> {
        let compose = || -> Result<_> {
            let mut mail =
                lettre::Message::builder().from(self.from.clone()).subject(&message.notification.title);
            for address in to {
                mail = mail.to(address.parse()?);
            }
            Ok(mail.header(ContentType::TEXT_PLAIN).body(message.text.clone())?)
        };
        let mail = compose()
            .map_err(|error| Undelivered::ForGood(format!("the mail cannot be written: {error}")))?;
        match tokio::time::timeout(4 * TIMEOUT, self.transport.send(mail)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) if error.is_permanent() => {
                Err(Undelivered::ForGood(format!("the mail server refused it: {error}")))
            }
            Ok(Err(error)) => Err(Undelivered::ForNow(format!("the mail server: {error}"))),
            Err(_) => Err(Undelivered::ForNow("the mail server does not answer".into())),
        }
    }
}
