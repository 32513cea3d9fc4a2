//! One request with its redirects.

use crate::access::Access;
use crate::client::Client;
use crate::fault::Fault;
use crate::reply::Reply;
use crate::urls;
use reqwest::Method;
use reqwest::header::{AUTHORIZATION, HeaderName, HeaderValue};
use url::Url;

const MAX_REDIRECTS: usize = 5;
const REDIRECTS: [u16; 5] = [301, 302, 303, 307, 308];

pub struct Request<'a> {
    pub url: Url,
    pub headers: Vec<(HeaderName, String)>,
    /// Sent only to the origin of `url`.
    pub authorization: Option<&'a str>,
    /// Makes it a POST. It holds a secret, so it follows no redirect to another origin.
    pub form: Option<String>,
    /// The origin of the mirror that is being asked.
    pub mirror: Option<&'a Url>,
}

impl Request<'_> {
    pub async fn send(&self, client: &Client<'_>) -> Result<Reply, Fault> {
        let mut url = self.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let reply = match client.exchange(self.addressed_to(&url)?, self.mirror).await {
                // The origin that was asked has answered, so it must not be taken for one that lacks TLS.
                Err(Fault::Unreachable(why)) if !urls::same_origin(&url, &self.url) => {
                    Err(Fault::Lasting(why))
                }
                other => other,
            }?;
            if !REDIRECTS.contains(&reply.status()) {
                return Ok(reply);
            }
            url = self.redirect_target(&reply, &client.access)?;
        }
        let host = urls::authority(&self.url);
        Err(Fault::Lasting(format!("{host} redirects more than {MAX_REDIRECTS} times")))
    }

    fn addressed_to(&self, url: &Url) -> Result<reqwest::Request, Fault> {
        let header_value = |text: &str| HeaderValue::from_str(text).map_err(|_| Fault::malformed(url));
        let method = if self.form.is_some() { Method::POST } else { Method::GET };
        let mut request = reqwest::Request::new(method, url.clone());
        for (name, value) in &self.headers {
            request.headers_mut().append(name, header_value(value)?);
        }
        if let Some(authorization) = self.authorization
            && urls::same_origin(url, &self.url)
        {
            request.headers_mut().insert(AUTHORIZATION, header_value(authorization)?);
        }
        *request.body_mut() = self.form.clone().map(reqwest::Body::from);
        Ok(request)
    }

    fn redirect_target(&self, reply: &Reply, access: &Access) -> Result<Url, Fault> {
        let host = urls::authority(&reply.url);
        let cannot_follow = || Fault::Lasting(format!("{host} sent a redirect that cannot be followed"));
        let location = reply.header("location").ok_or_else(cannot_follow)?;
        let target = urls::join(&reply.url, location).ok_or_else(cannot_follow)?;
        if self.form.is_some() && !urls::same_origin(&target, &reply.url) {
            return Err(cannot_follow());
        }
        let is_downgrade = urls::is_secure(&reply.url) && !urls::is_secure(&target);
        if is_downgrade && !access.table(&target).is_some_and(|table| table.insecure) {
            return Err(Fault::Lasting(format!(
                "{host} redirects from HTTPS to plain HTTP; to allow that, set insecure in [registries.\"{}\"]",
                urls::authority(&target)
            )));
        }
        Ok(target)
    }
}
