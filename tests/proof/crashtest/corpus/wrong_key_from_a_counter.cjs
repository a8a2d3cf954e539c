// Numbers its keys from one in each run, so after a restart the second refund is refused under the first one's key.
const fs = require("fs"), { claim, own, send } = require("./shop.cjs");

(async () => {
  let count = 0;
  for (const order of ["order-7", "order-8"]) {
    if (fs.existsSync(own(order))) continue;
    await send("/refunds", { order }, { key: `refund-${++count}` });
    claim(order);
  }
})();
